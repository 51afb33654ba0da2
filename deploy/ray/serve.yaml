http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: tenserve
    import_path: tenserve.ray_serve:build
    route_prefix: /
    # Any of the server's settings. Paths must exist on every node; with none, the demo is served.
    args:
      models: []
    deployments:
      - name: tenserve
        num_replicas: 2
        # Each replica takes as many threads as it has CPUs here.
        ray_actor_options:
          num_cpus: 1
        # Past this, Ray's proxy answers 503 at once.
        max_queued_requests: 1024
        # Longer than the server's own grace period.
        graceful_shutdown_timeout_s: 30
