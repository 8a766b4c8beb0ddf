# finish-guard as a shared service at http://finish-guard:8417/v1. It has the API key, and clients use client keys.
# Set the image, then, with client-keys.json containing {"a-team": "its key"}:
#   kubectl create secret generic deepseek --from-file=api-key=deepseek.key
#   kubectl create secret generic finish-guard --from-file=client-keys=client-keys.json
apiVersion: apps/v1
kind: Deployment
metadata:
  name: finish-guard
spec:
  # `replicas` is omitted, because each apply would override the autoscaler.
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: finish-guard}
  template:
    metadata:
      labels: {app.kubernetes.io/name: finish-guard}
    spec:
      terminationGracePeriodSeconds: 130  # server.drain, which includes server.lame_duck, plus time to send errors
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        fsGroup: 10001
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: finish-guard}
      containers:
        - name: finish-guard
          image: registry.example/finish-guard:VERSION
          env:
            - {name: FINISH_GUARD_UPSTREAM__API_KEY_FILE, value: /run/secrets/deepseek/api-key}
            - name: FINISH_GUARD_AUTH__CLIENT_KEYS
              valueFrom:
                secretKeyRef: {name: finish-guard, key: client-keys}
            # Keeps /metrics off the Service. Any pod can reach this port without a key, so /status is disabled.
            - {name: FINISH_GUARD_REPORTING__PORT, value: "9417"}
            - {name: FINISH_GUARD_REPORTING__STATUS, value: "false"}
            # Requests arrive until every node has removed this pod's endpoint. This replaces a preStop sleep.
            - {name: FINISH_GUARD_SERVER__LAME_DUCK, value: "10"}
            - {name: FINISH_GUARD_SERVER__DRAIN, value: "120"}
            - {name: FINISH_GUARD_SERVER__MAX_HELD_BYTES, value: "536870912"}
          ports:
            - {name: http, containerPort: 8417}
            - {name: reporting, containerPort: 9417}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: "1", memory: 1Gi}  # one event loop: scale with replicas, not cores
            limits: {memory: 2Gi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: deepseek, mountPath: /run/secrets/deepseek, readOnly: true}
      volumes:
        - name: deepseek
          secret: {secretName: deepseek, defaultMode: 288}  # 0440
---
apiVersion: v1
kind: Service
metadata:
  name: finish-guard
spec:
  selector: {app.kubernetes.io/name: finish-guard}
  ports:
    - {name: http, port: 8417, targetPort: http}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: finish-guard
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: finish-guard}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
  behavior:
    scaleDown:  # slowly, because a response that exceeds server.drain is interrupted
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 180}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: finish-guard
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: finish-guard}
