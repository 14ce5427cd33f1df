# The files come finished from packaging/stage, perhaps for another architecture.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none

Name: node-authorizer
Version: %{package_version}
Release: 1
Summary: Joins a machine to Kubernetes under its own name
License: Apache-2.0
AutoReqProv: no

%description
On a node it runs before kubelet, proves which machine it is, and writes
kubelet's bootstrap kubeconfig. On the control plane it checks that proof and
issues a token that is good for that node's name alone.

It does nothing until a file in /etc/node-authorizer is filled in.

%install
cp -a "%{staged_root}/." "%{buildroot}"
install -D -m 644 "%{license_file}" "%{buildroot}/usr/share/licenses/node-authorizer/LICENSE"

%post
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload || :
  [ "$1" -eq 1 ] || systemctl try-restart node-authorizer-server.service || :
  if [ "$1" -gt 1 ] && [ -e /run/systemd/generator/kubelet.service.d/zz-node-authorizer.conf ]; then
    systemctl start node-authorizer-check-in.timer || :
  fi
fi

%preun
if [ "$1" -eq 0 ] && [ -d /run/systemd/system ]; then
  systemctl stop node-authorizer-server.service node-authorizer-check-in.timer || :
fi

%postun
if [ "$1" -eq 0 ]; then
  rm -f /etc/systemd/system/multi-user.target.wants/node-authorizer-server.service
  # The machine's own key stays, because it may be enrolled.
  rm -f /var/lib/node-authorizer/joined.json /var/lib/node-authorizer/cluster.json /var/lib/node-authorizer/kubelet.env
  rmdir /var/lib/node-authorizer 2>/dev/null || :
  [ ! -d /run/systemd/system ] || systemctl daemon-reload || :
fi

%files
%dir /etc/node-authorizer
%config(noreplace) /etc/node-authorizer/*.env
/usr/bin/node-authorizer
/usr/lib/systemd/system/node-authorizer-*
/usr/lib/systemd/system-generators/*
/usr/share/node-authorizer
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
%doc /usr/share/man/man8/*
%license /usr/share/licenses/node-authorizer
