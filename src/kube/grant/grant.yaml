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
# A delete can return the Secret, and a create can make a service account's token.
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
  # list and watch keep the masters' addresses in a self-issued serving certificate.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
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
    resourceNames: [node-authorizer-approval, node-authorizer-tokens]
    verbs: [get]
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
