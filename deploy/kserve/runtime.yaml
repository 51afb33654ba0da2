apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: tenserve
spec:
  annotations:
    prometheus.kserve.io/port: "8080"
    prometheus.kserve.io/path: /metrics
  protocolVersions: [v2, grpc-v2]
  supportedModelFormats:
    # Triton's runtime also selects ONNX, with priority 1.
    - {name: onnx, version: "1", autoSelect: true, priority: 2}
    - {name: rten, version: "1", autoSelect: true, priority: 1}
  containers:
    - name: kserve-container
      image: tenserve:0.1.0
      # Clients address a model by the name of its InferenceService.
      args: [serve, "{{.Name}}=/mnt/models"]
      env:
        # These win over any that a Service named tenserve would set.
        - {name: TENSERVE_PORT, value: "8080"}
        - {name: TENSERVE_GRPC_PORT, value: "9000"}
        - {name: TENSERVE_STRICT_READINESS, value: "true"}
        - {name: TENSERVE_FROZEN_REASON, value: the InferenceService sets the model}
        - {name: TENSERVE_LOG_FORMAT, value: json}
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
      resources:
        requests: {cpu: "1", memory: 2Gi}
        limits: {cpu: "1", memory: 2Gi}
      securityContext:
        allowPrivilegeEscalation: false
        runAsNonRoot: true
        capabilities:
          drop: [ALL]
