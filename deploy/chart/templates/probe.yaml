{{- if .Values.probe.enabled }}
{{- $part := list . "probe" }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $.Release.Name }}-policy
data:
  policy.toml: {{ required "probe.policy is not set: name the back end's storage and brokers as example.yaml does, or write rule = []" .Values.probe.policy | quote }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-probe
  labels: {{- include "pidcap.labels" $part | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "pidcap.labels" $part | nindent 6 }}
  template:
    metadata:
      labels: {{- include "pidcap.labels" $part | nindent 8 }}
      annotations:
        checksum/policy: {{ sha256sum .Values.probe.policy | quote }}
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ quote .Values.probe.metricsPort }}
    spec:
      hostNetwork: true
      hostPID: true
      dnsPolicy: ClusterFirstWithHostNet
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.probe.nodeSelector }}
      tolerations: {{ toJson .Values.probe.tolerations }}
      containers:
        - name: probe
          image: {{ required "image is not set" .Values.image | quote }}
          # A probe records its own cgroup namespace, and a pod cannot ask for the node's.
          command: [nsenter, --target=1, --cgroup, pidcap-probe]
          args:
            {{- include "pidcap.kafkaArguments" $part | nindent 12 }}
            - --host=$(NODE)
            - --host-key=/state/host-key
            - --spool=/state/spool
            - --metrics=0.0.0.0:{{ .Values.probe.metricsPort }}
            - --policy=/policy/policy.toml
            {{- range .Values.probe.arguments }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: NODE
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          ports:
            - {name: metrics, containerPort: {{ .Values.probe.metricsPort }}}
          readinessProbe:
            httpGet: {path: /health, port: metrics}
          resources: {{ toJson .Values.probe.resources }}
          securityContext:
            readOnlyRootFilesystem: true
            # The runtime's profile forbids looking at process 1.
            appArmorProfile: {type: Unconfined}
            seLinuxOptions: {type: spc_t}
            capabilities:
              drop: [ALL]
              add: [SYS_ADMIN, NET_ADMIN, SYS_PTRACE]
          volumeMounts:
            - {name: kafka, mountPath: /kafka, readOnly: true}
            - {name: state, mountPath: /state}
            - {name: cgroups, mountPath: /sys/fs/cgroup, readOnly: true}
            - {name: policy, mountPath: /policy}
      volumes:
        {{- include "pidcap.kafkaVolume" $part | nindent 8 }}
        - name: state
          hostPath: {path: {{ quote .Values.probe.stateFolder }}, type: DirectoryOrCreate}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: policy
          configMap: {name: {{ .Release.Name }}-policy}
{{- end }}
