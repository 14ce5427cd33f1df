# Alert rules for Prometheus. Add this file to rule_files, or its groups to a PrometheusRule.
groups:
  - name: node-authorizer
    rules:
      - alert: NodeAuthorizerNotReady
        expr: (max(node_authorizer_ready) or vector(0)) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica can issue tokens, so no node can join. The server's log names the remedy.
      - alert: NodeAuthorizerNotWatching
        expr: min(node_authorizer_watch_failed) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica can watch CSRs, so nodes get tokens but no certificates.
      - alert: NodeAuthorizerErrors
        expr: sum(increase(node_authorizer_error_counter[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Joins keep getting 503. Look for outcome=error in the audit log.
      - alert: NodeAuthorizerRefusals
        expr: sum by (reason) (increase(node_authorizer_refusals_total{reason!="name-in-use"}[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Machines keep being refused with {{ $labels.reason }}."
      - alert: NodeAuthorizerNameInUse
        expr: sum(increase(node_authorizer_refusals_total{reason="name-in-use"}[2m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A machine keeps asking for the name of a live Node. One that has lost its disk waits about a minute.
      - alert: NodeAuthorizerDeniedCsr
        expr: sum(increase(node_authorizer_csrs_total{outcome="denied"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A token asked for another certificate than its own node's, or its name was banned or taken meanwhile.
      - alert: NodeAuthorizerUnusedTokens
        expr: sum(increase(node_authorizer_unused_tokens_total[10m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: Machines keep getting tokens that lead to no CSR. Their kubelet does not start, or cannot use the token.
      - alert: NodeAuthorizerBanNotEnforced
        expr: max(node_authorizer_missing_shut_outs) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A banned node can still write. The server's log says why.
      - alert: NodeAuthorizerNodeOutOfLine
        expr: max(node_authorizer_nodes_out_of_line) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A Node cannot be given its marks or labels. The server's log names it.
      - alert: NodeAuthorizerUnnamedClusterCa
        expr: max(node_authorizer_unnamed_cluster_cas) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The server's certificate does not name a cluster CA, so joined nodes will not take it. Run install.
      - alert: NodeAuthorizerFeatureOff
        expr: max by (feature) (node_authorizer_feature_off) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The grant lacks the rights for {{ $labels.feature }}. Run this version's install or grant."
      - alert: NodeAuthorizerPendingServingCsr
        expr: sum(increase(node_authorizer_serving_csrs_total{outcome="pending"}[20m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A kubelet keeps asking for a serving certificate in vain. Look for outcome=pending in the audit log.
      - alert: NodeAuthorizerDroppedLogLines
        expr: increase(node_authorizer_dropped_log_lines_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Nobody read the server's log in time, so audit lines were lost.
      - alert: NodeAuthorizerReloadFailed
        expr: node_authorizer_reload_failed == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The changed {{ $labels.config }} files are broken. A restart would fail."
      - alert: NodeAuthorizerCertificateExpiring
        expr: node_authorizer_certificate_expiry_timestamp_seconds - time() < 10 * 86400
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.certificate }} certificate expires within ten days."
