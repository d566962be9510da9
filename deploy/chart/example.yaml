image: registry.example/pidcap:0.4.0
enricherImage: registry.example/pidcap-enricher:0.4.0
kafka:
  brokers: kafka-1.example:9093,kafka-2.example:9093
probe:
  user: probe
  # The NFS server that holds the archive and the job's checkpoints.
  policy: |
    [[rule]]
    network = "192.0.2.10"
    port = 2049
    keep = "headers"
enricher:
  user: enricher
  arguments: [--detect]
archiver:
  user: archiver
  arguments: [--max-size, 80%]
