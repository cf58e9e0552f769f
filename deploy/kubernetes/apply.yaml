apiVersion: apps/v1
kind: Deployment
metadata:
  name: scd-stream-apply
spec:
  # A second copy, as during a rollout, is safe and no faster.
  replicas: 1
  selector:
    matchLabels: { app.kubernetes.io/component: apply }
  template:
    metadata:
      labels: { app.kubernetes.io/component: apply }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9464" }
    spec:
      # An interrupted transaction rolls back, together with its checkpoint.
      terminationGracePeriodSeconds: 35
      # Links would add SCD_STREAM_* variables, and those are the config's overrides.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: apply
          image: scd-stream
          args: [apply, /etc/scd-stream/customer.toml, --listen, "0.0.0.0:9464"]
          envFrom:
            - secretRef: { name: scd-stream }
          ports:
            - { name: metrics, containerPort: 9464 }
          startupProbe:
            httpGet: { path: /health, port: metrics }
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /health, port: metrics }
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 4
          readinessProbe:
            httpGet: { path: /ready, port: metrics }
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: { cpu: 500m, memory: 512Mi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/scd-stream, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: config
          configMap: { name: scd-stream }
        # On disk, since a replica is as large as the dimension.
        - name: tmp
          emptyDir: {}
