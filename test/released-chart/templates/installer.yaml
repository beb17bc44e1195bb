{{- if .Values.installer.enabled }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: wasmlsm-installer
  namespace: {{ .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: wasmlsm-installer
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: wasmlsm-installer
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: wasmlsm-installer
subjects:
  - kind: ServiceAccount
    name: wasmlsm-installer
    namespace: {{ .Release.Namespace }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: wasmlsm-installer
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: wasmlsm-installer
  template:
    metadata:
      labels:
        app.kubernetes.io/name: wasmlsm-installer
    spec:
      serviceAccountName: wasmlsm-installer
      hostNetwork: true
      # systemctl needs the host's PID namespace.
      hostPID: true
      nodeSelector: {{- toYaml .Values.installer.nodeSelector | nindent 8 }}
      tolerations: {{ toJson .Values.installer.tolerations }}
      terminationGracePeriodSeconds: 1
      initContainers:
        - name: install
          image: {{ .Values.installer.image }}
          command: [/opt/wasmlsm/install-node, {{ .Values.installer.target }}]
          {{- with .Values.installer.dataDir }}
          args: [--data-dir, {{ quote . }}]
          {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          securityContext:
            privileged: true
          volumeMounts:
            - name: node
              mountPath: /node
      # A DaemonSet needs a container that keeps running. This one is unprivileged.
      containers:
        - name: done
          image: {{ .Values.installer.image }}
          command: [sleep, infinity]
          securityContext:
            runAsUser: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
      volumes:
        - name: node
          hostPath:
            path: /
{{- end }}
