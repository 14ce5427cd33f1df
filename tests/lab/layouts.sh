# shellcheck shell=bash
# The units and variables through which kubeadm's packages and kOps' nodeup start kubelet.

lay_out_kubeadm() { # ROOT
  install -D --mode=644 /dev/stdin "$1/usr/lib/systemd/system/kubelet.service" <<'UNIT'
[Unit]
Wants=network-online.target
After=network-online.target
[Service]
ExecStart=/usr/bin/kubelet
Restart=always
StartLimitInterval=0
RestartSec=10
[Install]
WantedBy=multi-user.target
UNIT
  install -D --mode=644 /dev/stdin "$1/usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf" <<'UNIT'
[Service]
Environment="KUBELET_KUBECONFIG_ARGS=--bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf --kubeconfig=/etc/kubernetes/kubelet.conf"
Environment="KUBELET_CONFIG_ARGS=--config=/var/lib/kubelet/config.yaml"
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
EnvironmentFile=-/etc/default/kubelet
ExecStart=
ExecStart=/usr/bin/kubelet $KUBELET_KUBECONFIG_ARGS $KUBELET_CONFIG_ARGS $KUBELET_KUBEADM_ARGS $KUBELET_EXTRA_ARGS
UNIT
}

lay_out_kops() { # ROOT
  install -D --mode=644 /dev/stdin "$1/usr/lib/systemd/system/kubelet.service" <<'UNIT'
[Unit]
After=containerd.service
[Service]
EnvironmentFile=/etc/sysconfig/kubelet
ExecStart=/usr/local/bin/kubelet "$DAEMON_ARGS"
Restart=always
RestartSec=2s
StartLimitInterval=0
KillMode=process
[Install]
WantedBy=multi-user.target
UNIT
  install -D --mode=644 /dev/stdin "$1/etc/sysconfig/kubelet" <<'VARIABLES'
DAEMON_ARGS="--hostname-override=not-this-name --kubeconfig=/var/lib/kubelet/kubeconfig --config=/var/lib/kubelet/kubelet.conf"
VARIABLES
  mkdir -p "$1/etc/kubernetes/manifests" "$1/var/lib/kubelet"
}

# Any CNI file makes containerd report NetworkReady. No plugin is run.
lay_out_network() { # ROOT
  mkdir -p "$1/etc/cni/net.d"
  echo '{"cniVersion":"1.0.0","name":"lab","plugins":[{"type":"loopback"}]}' >"$1/etc/cni/net.d/lab.conflist"
}
