apiVersion: apps/v1
kind: Deployment
metadata:
  name: tenserve
spec:
  # The autoscaler owns the number of replicas.
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  template:
    spec:
      automountServiceAccountToken: false
      # Otherwise the Service sets TENSERVE_PORT to a URL in every pod.
      enableServiceLinks: false
      # Longer than the shutdown delay and the grace period together.
      terminationGracePeriodSeconds: 35
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: tenserve
      containers:
        - name: tenserve
          image: tenserve:0.1.0
          ports:
            - name: http
              containerPort: 8000
            - name: grpc
              containerPort: 8001
          env:
            - name: TENSERVE_GRPC_PORT
              value: "8001"
            - name: TENSERVE_API_KEY
              valueFrom:
                secretKeyRef:
                  name: tenserve-keys
                  key: api-key
            - name: TENSERVE_ADMIN_KEY
              valueFrom:
                secretKeyRef:
                  name: tenserve-keys
                  key: admin-key
            # A pod with a model that failed never becomes ready, so a bad rollout stops.
            - name: TENSERVE_STRICT_READINESS
              value: "true"
            - name: TENSERVE_FROZEN_REASON
              value: the Deployment sets the models of every replica; change it instead
            # Keeps answering while the pod is taken out of the Service.
            - name: TENSERVE_SHUTDOWN_DELAY
              value: "5"
            - name: TENSERVE_CACHE_MAX_BYTES
              value: 8GiB
            - name: TENSERVE_LOG_FORMAT
              value: json
          # The CPU limit sets the number of threads, and the memory limit the budget for runs.
          resources:
            requests:
              cpu: "2"
              memory: 4Gi
            limits:
              cpu: "2"
              memory: 4Gi
          startupProbe:
            httpGet:
              path: /v2/health/live
              port: http
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet:
              path: /v2/health/ready
              port: http
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet:
              path: /v2/health/live
              port: http
            periodSeconds: 10
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: cache
              mountPath: /var/cache/tenserve
      volumes:
        - name: cache
          emptyDir:
            sizeLimit: 10Gi
