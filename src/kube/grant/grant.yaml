# Each of these policies closes a hole that RBAC alone leaves open, so they are applied first.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: node-authorizer-approval
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [certificates.k8s.io]
        apiVersions: ["*"]
        operations: [UPDATE]
        resources: [certificatesigningrequests/approval]
  variables:
    - name: byServer
      expression: request.userInfo.username in ["system:serviceaccount:kube-system:node-authorizer"]
    - name: ours
      expression: has(oldObject.spec.groups) && 'system:bootstrappers:node-authorizer' in oldObject.spec.groups
    - name: approves
      expression: >-
        has(object.status) && has(object.status.conditions) &&
        object.status.conditions.exists(c, c.type == 'Approved')
  validations:
    - expression: variables.byServer || !variables.ours || !variables.approves
      reason: Forbidden
      message: only node-authorizer approves CSRs made with its tokens
    - expression: variables.ours || !variables.byServer
      reason: Forbidden
      message: node-authorizer decides only CSRs made with its tokens
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: node-authorizer-approval
spec:
  policyName: node-authorizer-approval
  validationActions: [Deny]
---
# Without this, a delete could return any Secret, and a create could make a service account's token.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: node-authorizer-tokens
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: ["*"]
        operations: [CREATE, DELETE]
        resources: [secrets]
  matchConditions:
    - name: byServer
      expression: request.userInfo.username in ["system:serviceaccount:kube-system:node-authorizer"]
  variables:
    - name: secret
      expression: "request.operation == 'DELETE' ? oldObject : object"
  validations:
    - expression: >-
        has(variables.secret.type) && variables.secret.type == 'bootstrap.kubernetes.io/token' &&
        variables.secret.metadata.name.startsWith('bootstrap-token-') &&
        has(variables.secret.metadata.labels) &&
        variables.secret.metadata.labels.exists(key, key == 'app.kubernetes.io/managed-by' &&
        variables.secret.metadata.labels[key] == 'node-authorizer') &&
        has(variables.secret.data) && 'expiration' in variables.secret.data &&
        variables.secret.data.all(key, key in
        ['token-id', 'token-secret', 'expiration', 'usage-bootstrap-authentication', 'auth-extra-groups'])
      reason: Forbidden
      message: node-authorizer creates and deletes only its own expiring bootstrap tokens
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: node-authorizer-tokens
spec:
  policyName: node-authorizer-tokens
  validationActions: [Deny]
---
# Refuses the writes of the kubelets on the shut-out list. The list is an annotation on a ClusterRole, because a
# parameter of a kind that the API server does not watch anyway goes stale when its policy is deleted and made again.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: node-authorizer-banned
spec:
  failurePolicy: Fail
  paramKind: {apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole}
  # Whoever sends it, a request that matches fails if its namespace cannot be found. So in namespaces, these rules
  # name only what the Node authorizer lets a kubelet write, and leave deletes to the next policy.
  matchConstraints:
    resourceRules:
      - {apiGroups: ["*"], apiVersions: ["*"], operations: ["*"], resources: ["*/*"], scope: Cluster}
      - {apiGroups: [coordination.k8s.io], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [leases]}
      - {apiGroups: ["", events.k8s.io], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [events]}
      - apiGroups: [""]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [pods/status, pods/eviction, serviceaccounts/token, persistentvolumeclaims/status]
      - {apiGroups: [""], apiVersions: ["*"], operations: [CREATE], resources: [pods]}
      - {apiGroups: [certificates.k8s.io], apiVersions: ["*"], operations: [CREATE], resources: [podcertificaterequests]}
  matchConditions:
    - name: byKubelet
      expression: request.userInfo.username.startsWith('system:node:')
  validations:
    - expression: >-
        !(' ' + params.metadata.?annotations[?'node-authorizer/shut-out'].orValue('') + ' ')
        .contains(' ' + request.userInfo.username.substring(12) + ' ')
      reason: Forbidden
      message: this node is banned, and is on node-authorizer's shut-out list
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: node-authorizer-banned
spec:
  policyName: node-authorizer-banned
  validationActions: [Deny]
  paramRef: {name: node-authorizer-banned, parameterNotFoundAction: Allow}
---
# The selector takes every namespace, but fails for one that was removed by force. That failure is ignored, so that
# what was left in the namespace can still be deleted.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: node-authorizer-banned-deletes
spec:
  failurePolicy: Ignore
  paramKind: {apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole}
  matchConstraints:
    namespaceSelector:
      matchExpressions: [{key: kubernetes.io/metadata.name, operator: Exists}]
    resourceRules:
      - {apiGroups: ["", coordination.k8s.io], apiVersions: ["*"], operations: [DELETE], resources: [pods, leases]}
  matchConditions:
    - name: byKubelet
      expression: request.userInfo.username.startsWith('system:node:')
  validations:
    - expression: >-
        !(' ' + params.metadata.?annotations[?'node-authorizer/shut-out'].orValue('') + ' ')
        .contains(' ' + request.userInfo.username.substring(12) + ' ')
      reason: Forbidden
      message: this node is banned, and is on node-authorizer's shut-out list
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: node-authorizer-banned-deletes
spec:
  policyName: node-authorizer-banned-deletes
  validationActions: [Deny]
  paramRef: {name: node-authorizer-banned, parameterNotFoundAction: Allow}
---
# A server can lift no shut-out, even if it is compromised.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: node-authorizer-banned-list
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [rbac.authorization.k8s.io]
        apiVersions: ["*"]
        operations: [UPDATE]
        resources: [clusterroles]
  matchConditions:
    - name: byServer
      expression: request.userInfo.username in ["system:serviceaccount:kube-system:node-authorizer"]
  variables:
    - {name: annotations, expression: "object.metadata.?annotations.orValue({})"}
    - {name: oldAnnotations, expression: "oldObject.metadata.?annotations.orValue({})"}
  validations:
    - expression: >-
        variables.annotations[?'node-authorizer/shut-out'].orValue('')
        .startsWith(variables.oldAnnotations[?'node-authorizer/shut-out'].orValue('') + ' ') &&
        [variables.annotations, variables.oldAnnotations].all(annotations, annotations.all(key,
        key == 'node-authorizer/shut-out' || variables.annotations[?key] == variables.oldAnnotations[?key])) &&
        object.?rules == oldObject.?rules && object.?aggregationRule == oldObject.?aggregationRule &&
        object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
      reason: Forbidden
      message: node-authorizer only adds to the shut-out list
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: node-authorizer-banned-list
spec:
  policyName: node-authorizer-banned-list
  validationActions: [Deny]
---
# The ClusterRole at the end of this file has no list, so `kubectl replace` would lift every shut-out.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: node-authorizer-banned-replace
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [rbac.authorization.k8s.io]
        apiVersions: ["*"]
        operations: [UPDATE]
        resources: [clusterroles]
        resourceNames: [node-authorizer-banned]
  validations:
    - expression: >-
        object.metadata.?annotations[?'node-authorizer/shut-out'].hasValue() ||
        oldObject.metadata.?annotations[?'node-authorizer/shut-out'].orValue('') == ''
      reason: Forbidden
      message: this would drop the shut-out list; use kubectl apply, which keeps it, or node-authorizer unban
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: node-authorizer-banned-replace
spec:
  policyName: node-authorizer-banned-replace
  validationActions: [Deny]
---
# The output of `install --print` has the machines file as the folder had it, which may be from before a ban.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: node-authorizer-printed-machines
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: ["*"]
        operations: [UPDATE]
        resources: [configmaps]
        resourceNames: [node-authorizer-machines]
  matchConditions:
    - name: printed
      expression: >-
        request.namespace == 'kube-system' && object.metadata.?annotations[?'node-authorizer/printed'].hasValue()
  # The steps are separate, and the pattern is short, so that a file of 1 MiB stays within each expression's budget.
  variables:
    - {name: oldText, expression: "'\\n' + oldObject.?data.?machines.orValue('').lowerAscii()"}
    - {name: newText, expression: "'\\n' + object.?data.?machines.orValue('').lowerAscii()"}
    - name: oldLines
      expression: variables.oldText.findAll(r'[\r\n][^\w#]*ban[^\w#]+[\w.:-]+')
    - name: newLines
      expression: variables.newText.findAll(r'[\r\n][^\w#]*ban[^\w#]+[\w.:-]+')
    - name: oldBans
      expression: variables.oldLines.map(line, line.find(r'[\w.:-]+$'))
    - name: newBans
      expression: variables.newLines.map(line, line.find(r'[\w.:-]+$'))
  validations:
    - expression: >-
        variables.oldBans == variables.newBans || variables.oldBans.all(ban, ban in variables.newBans)
      reason: Forbidden
      message: >-
        this would drop a ban line, and only node-authorizer unban lifts a ban; run node-authorizer install to take the
        cluster's lines into the folder, and print again
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: node-authorizer-printed-machines
spec:
  policyName: node-authorizer-printed-machines
  validationActions: [Deny]
---
# A kubelet can give its Node so many labels and annotations that going through them exceeds a policy's budget. So
# a change of labels alone goes through neither.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: node-authorizer-nodes
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: ["*"]
        operations: [UPDATE]
        resources: [nodes]
  matchConditions:
    - name: byServer
      expression: request.userInfo.username in ["system:serviceaccount:kube-system:node-authorizer"]
  variables:
    - {name: annotations, expression: "object.metadata.?annotations.orValue({})"}
    - {name: oldAnnotations, expression: "oldObject.metadata.?annotations.orValue({})"}
  validations:
    - expression: >-
        object.?spec == oldObject.?spec &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
      reason: Forbidden
      message: node-authorizer changes only a Node's labels and its own annotations
    - expression: >-
        variables.annotations == variables.oldAnnotations || (size(variables.oldAnnotations) <= 2000 &&
        [variables.annotations, variables.oldAnnotations].all(annotations, annotations.all(key,
        key.startsWith('node-authorizer/') || key == 'kubeadm.alpha.kubernetes.io/cri-socket' ||
        variables.annotations[?key] == variables.oldAnnotations[?key])))
      reason: Forbidden
      message: node-authorizer changes only a Node's labels and its own annotations, and no annotation among over 2,000
    - expression: >-
        ['control-plane', 'master', 'etcd'].map(role, 'node-role.kubernetes.io/' + role).all(key,
        object.metadata.?labels[?key] == oldObject.metadata.?labels[?key])
      reason: Forbidden
      message: node-authorizer does not change which Nodes are masters
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: node-authorizer-nodes
spec:
  policyName: node-authorizer-nodes
  validationActions: [Deny]
---
# NodeRestriction protects labels, but lets a kubelet write any annotation on its Node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: node-authorizer-marks
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [nodes, nodes/status]
  matchConditions:
    - name: byKubelet
      expression: request.userInfo.username.startsWith('system:node:')
  variables:
    - {name: annotations, expression: "object.metadata.?annotations.orValue({})"}
    - {name: oldAnnotations, expression: "oldObject == null ? {} : oldObject.metadata.?annotations.orValue({})"}
  validations:
    - expression: >-
        [variables.annotations, variables.oldAnnotations].all(annotations, annotations.all(key,
        !key.startsWith('node-authorizer/') || variables.annotations[?key] == variables.oldAnnotations[?key]))
      reason: Forbidden
      message: a kubelet cannot change node-authorizer's annotations
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: node-authorizer-marks
spec:
  policyName: node-authorizer-marks
  validationActions: [Deny]
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: node-authorizer
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: node-authorizer
  namespace: kube-system
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create, delete]
  # A create that names its object in the path, as a server-side apply does, is the only one that this allows.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [node-authorizer-refused]
    verbs: [get, create, patch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [node-authorizer-machines]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: node-authorizer
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: node-authorizer}
subjects:
  - {kind: ServiceAccount, name: node-authorizer, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: node-authorizer
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, patch]
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests]
    verbs: [list, watch]
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests/approval]
    verbs: [patch]
  - apiGroups: [certificates.k8s.io]
    resources: [signers]
    resourceNames: [kubernetes.io/kube-apiserver-client-kubelet]
    verbs: [approve]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
    resourceNames:
      - node-authorizer-approval
      - node-authorizer-tokens
      - node-authorizer-banned
      - node-authorizer-banned-deletes
      - node-authorizer-banned-list
      - node-authorizer-nodes
      - node-authorizer-marks
    verbs: [get]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    resourceNames: [node-authorizer-banned]
    verbs: [get, list, watch, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: node-authorizer
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: node-authorizer}
subjects:
  - {kind: ServiceAccount, name: node-authorizer, namespace: kube-system}
---
# A token may ask for a certificate.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: node-authorizer-bootstrap
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:node-bootstrapper"}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:bootstrappers:node-authorizer"}
---
# A kubelet may renew the certificate that it has.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: node-authorizer-renewal
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:certificates.k8s.io:certificatesigningrequests:selfnodeclient
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
---
# A token may read the kubelet configuration that kubeadm keeps.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: node-authorizer-kubelet-config
  namespace: kube-system
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [kubelet-config]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: node-authorizer-kubelet-config
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: node-authorizer-kubelet-config}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:bootstrappers:node-authorizer"}
---
# The server tells nodes the cluster's address and CA. kubeadm lets only anonymous users read them.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: node-authorizer
  namespace: kube-public
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [cluster-info]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: node-authorizer
  namespace: kube-public
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: node-authorizer}
subjects:
  - {kind: ServiceAccount, name: node-authorizer, namespace: kube-system}
---
# This role allows nothing. The shut-out list is an annotation on it, left out here so that applying this keeps it.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: node-authorizer-banned
  # An apply must own some field, or Kubernetes would hand it the list at the next one.
  labels: {k8s-app: node-authorizer}
