# Flink's settings in the lab.
jobmanager.rpc.address: jobmanager
jobmanager.bind-host: 0.0.0.0
rest.address: jobmanager
rest.bind-address: 0.0.0.0
web.cancel.enable: false
parallelism.default: 1
state.backend.type: rocksdb
execution.checkpointing.incremental: true
restart-strategy.type: exponential-delay
restart-strategy.exponential-delay.max-backoff: 5s
cluster.registration.initial-timeout: 1000
cluster.registration.error-delay: 1000

# These are fixed, since lab/compose/start lists them for the machine's probe. RPC to the JobManager is on 6123.
taskmanager.data.port: 6121
taskmanager.rpc.port: 6122
blob.server.port: 6124
metrics.internal.query-service.port: 6125

# Any local user can reach a container's address, so every port requires a client certificate.
# The Prometheus reporter can neither do that nor bind to loopback, so it is off.
security.ssl.internal.enabled: true
security.ssl.rest.enabled: true
security.ssl.rest.authentication-enabled: true
security.ssl.algorithms: TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256
security.ssl.keystore: /lab/back-end-logins/flink.p12
security.ssl.truststore: /lab/back-end-logins/flink.p12
# The file's mode protects the key. Java requires a password all the same.
security.ssl.keystore-password: pidcap
security.ssl.key-password: pidcap
security.ssl.truststore-password: pidcap
