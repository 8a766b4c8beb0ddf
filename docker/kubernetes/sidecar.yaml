# finish-guard as a native sidecar (Kubernetes 1.29 or later): it starts before the app and stops after it.
# Only the sidecar has the API key. Set the two images, then:
#   kubectl create secret generic deepseek --from-file=api-key=deepseek.key
apiVersion: apps/v1
kind: Deployment
metadata:
  name: my-app
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: my-app}
  template:
    metadata:
      labels: {app.kubernetes.io/name: my-app}
    spec:
      terminationGracePeriodSeconds: 130  # shared: the drain starts only when the app has exited
      securityContext:
        fsGroup: 10001
      initContainers:
        - name: finish-guard
          image: registry.example/finish-guard:VERSION
          restartPolicy: Always
          env:
            # Only this pod can use the key. A service mesh that forwards to loopback needs client keys instead.
            - {name: FINISH_GUARD_SERVER__HOST, value: 127.0.0.1}
            - {name: FINISH_GUARD_AUTH__TRUST_NETWORK, value: "true"}
            - {name: FINISH_GUARD_UPSTREAM__API_KEY_FILE, value: /run/secrets/deepseek/api-key}
            # The kubelet cannot reach loopback. The cluster gets only the probes and /metrics on this port.
            # /status stays on loopback, like server.host: kubectl port-forward deployment/my-app 9417
            - {name: FINISH_GUARD_REPORTING__HOST, value: 0.0.0.0}
            - {name: FINISH_GUARD_REPORTING__PORT, value: "9417"}
            - {name: FINISH_GUARD_SERVER__LAME_DUCK, value: "0"}
            - {name: FINISH_GUARD_SERVER__DRAIN, value: "20"}
            - {name: FINISH_GUARD_SERVER__MAX_HELD_BYTES, value: "134217728"}
          ports:
            - {name: reporting, containerPort: 9417}
          startupProbe:
            httpGet: {path: /readyz, port: reporting}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: reporting}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: deepseek, mountPath: /run/secrets/deepseek, readOnly: true}
      containers:
        - name: app
          image: registry.example/my-app:VERSION
          env:
            - {name: DEEPSEEK_BASE_URL, value: "http://127.0.0.1:8417/v1"}
            - {name: DEEPSEEK_API_KEY, value: unused}  # SDKs require a value
      volumes:
        - name: deepseek
          secret: {secretName: deepseek, defaultMode: 288}  # 0440
