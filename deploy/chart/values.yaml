# Both are built from the Dockerfile: its default target, and "enricher".
image: ""
enricherImage: ""
imagePullSecrets: []

kafka:
  brokers: ""
  # Each part's Secret has ca.crt. Without it the system's authorities are trusted.
  ownAuthority: true
  # TLS is required, unless this is "private" or "anywhere".
  clearText: ""

# A part with a user logs in with its Secret's "password". One without presents its tls.crt and tls.key.
probe:
  enabled: true
  secret: pidcap-probe
  user: ""
  # The host key and the spool.
  stateFolder: /var/lib/pidcap-probe
  # Required: the text of a policy file. It must name the servers of any network storage that the back end uses, and the
  # replication of any brokers in this cluster, or those nodes feed on themselves. "rule = []" keeps everything.
  policy: ""
  arguments: []
  metricsPort: 9464
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: [{operator: Exists}]
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}

enricher:
  enabled: true
  secret: pidcap-enricher
  user: ""
  serviceAccount: flink
  # A ReadWriteMany claim, for checkpoints, savepoints and high availability.
  claim: pidcap-flink
  parallelism: 2
  arguments: []
  jobManager: {cpu: 0.5, memory: 1536m}
  taskManager: {cpu: 1, memory: 4096m}
  flinkConfiguration: {}

archiver:
  enabled: true
  secret: pidcap-archiver
  user: ""
  replicas: 2
  # ReadWriteMany, for more than one.
  claim: pidcap-archive
  # It has signing-key.
  signingKeySecret: pidcap-signing-key
  arguments: []
  resources:
    requests: {cpu: 500m, memory: 1Gi}
    limits: {memory: 4Gi}
