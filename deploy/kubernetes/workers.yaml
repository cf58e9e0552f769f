apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: scd-stream-worker
spec:
  # At most the config's `shards`.
  replicas: 2
  serviceName: scd-stream-worker
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app.kubernetes.io/component: worker }
  template:
    metadata:
      labels: { app.kubernetes.io/component: worker }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9464" }
    spec:
      # A worker takes at most 25 s to stop.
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
        - name: worker
          image: scd-stream
          args: [run, /etc/scd-stream/customer.toml, --listen, "0.0.0.0:9464"]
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
            requests: { cpu: "1", memory: 512Mi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/scd-stream, readOnly: true }
            - { name: tmp, mountPath: /tmp }
            - { name: state, mountPath: /var/lib/scd-stream }
      volumes:
        - name: config
          configMap: { name: scd-stream }
        # On disk, since a replica is as large as the dimension.
        - name: tmp
          emptyDir: {}
  # A cache of the changelog, which avoids a full restore at each restart.
  volumeClaimTemplates:
    - metadata: { name: state }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 10Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: scd-stream-worker
spec:
  clusterIP: None
  # A worker that is restoring, or has a stopped dimension, must still be scraped.
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/component: worker }
  ports:
    - { name: metrics, port: 9464 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: scd-stream-worker
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/component: worker }
