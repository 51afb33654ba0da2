name: tenserve

services:
  tenserve:
    image: tenserve
    build: ..
    ports:
      - 127.0.0.1:8000:8000
      - 127.0.0.1:8001:8001
    environment:
      - TENSERVE_API_KEY
      - TENSERVE_ADMIN_KEY
      - TENSERVE_GRPC_PORT=8001
      - TENSERVE_STRICT_READINESS=true
    volumes:
      # An empty volume, and so the demo, unless MODELS names a folder.
      - ${MODELS:-models}:/models:ro
      - cache:/var/cache/tenserve
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # Longer than the server's own grace period.
    stop_grace_period: 30s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - metrics:/prometheus
    configs:
      - source: api-key
        target: /etc/prometheus/api-key
    restart: unless-stopped

configs:
  api-key:
    content: ${TENSERVE_API_KEY:-none}

volumes:
  models:
  cache:
  metrics:
