# The server, on every control-plane node. Both the kustomization and `node-authorizer install`
# use this file. The grant creates its service account, and the Secret node-authorizer holds
# its certificates.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: node-authorizer
  namespace: kube-system
  labels:
    k8s-app: node-authorizer
spec:
  selector:
    matchLabels:
      k8s-app: node-authorizer
  # A master that is down counts as unavailable. So this lets a change through while most masters are up,
  # and still keeps a bad change from replacing every server.
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 50%
  template:
    metadata:
      labels:
        k8s-app: node-authorizer
      annotations:
        # For kOps' dns-controller. CLUSTER_NAME is filled in from the settings.
        dns.alpha.kubernetes.io/internal: node-authorizer-internal.CLUSTER_NAME
        prometheus.io/port: "10443"
        prometheus.io/scheme: https
        prometheus.io/scrape: "true"
    spec:
      # Machines that have not joined cannot reach the pod network, and verify-ip needs their address.
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      nodeSelector:
        node-role.kubernetes.io/control-plane: ""
      tolerations:
        - key: node-role.kubernetes.io/control-plane
          operator: Exists
        # A new cluster needs workers before its network and cloud add-ons can run.
        - key: node.kubernetes.io/not-ready
          operator: Exists
        - key: node.cloudprovider.kubernetes.io/uninitialized
          operator: Exists
        # These keep a master that is down in the total of which maxUnavailable is half.
        - key: node.kubernetes.io/unreachable
          operator: Exists
        - key: node.cloudprovider.kubernetes.io/shutdown
          operator: Exists
      priorityClassName: system-node-critical
      serviceAccountName: node-authorizer
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: node-authorizer
          image: node-authorizer
          args:
            - server
            - --tls-cert=/certs/server.pem
            - --tls-private-key=/certs/server-key.pem
            - --tls-client-ca=/certs/ca.pem
          env:
            - name: MACHINES_FROM_CLUSTER
              value: "true"
            # An image of version 0.3 ignores the variable above, and reads the same file from its volume.
            - name: MACHINES
              value: /machines/machines
          envFrom:
            - configMapRef:
                name: node-authorizer
          ports:
            - name: https
              containerPort: 10443
          livenessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /health}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /ready}
            timeoutSeconds: 5
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests: {cpu: 10m, memory: 10Mi}
            limits: {cpu: 100m, memory: 64Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: certs, mountPath: /certs, readOnly: true}
            - {name: machines, mountPath: /machines, readOnly: true}
      volumes:
        - name: certs
          secret:
            secretName: node-authorizer
            defaultMode: 288 # 0440 in octal, a form that not every YAML parser reads
        - name: machines
          configMap:
            name: node-authorizer-machines
