{{- $values := include "wasmlsm.values" . | fromYaml }}
{{- if $values.installer.enabled }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: wasmlsm-installer
  namespace: {{ .Release.Namespace }}
automountServiceAccountToken: false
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
      # The token can patch nodes, so it is mounted only into the container that exits.
      automountServiceAccountToken: false
      hostNetwork: true
      # systemctl needs the host's PID namespace.
      hostPID: true
      nodeSelector: {{- toYaml $values.installer.nodeSelector | nindent 8 }}
      tolerations: {{ toJson $values.installer.tolerations }}
      {{- with $values.installer.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      imagePullSecrets: {{ toJson $values.imagePullSecrets }}
      terminationGracePeriodSeconds: 1
      initContainers:
        - name: install
          image: {{ $values.installer.image }}
          command: [/opt/wasmlsm/install-node, {{ $values.installer.target }}]
          {{- with $values.installer.dataDir }}
          args: [--data-dir, {{ quote . }}]
          {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          resources: {{ toJson $values.installer.resources }}
          securityContext:
            privileged: true
          volumeMounts:
            - name: node
              mountPath: /node
            - name: token
              mountPath: /var/run/secrets/kubernetes.io/serviceaccount
              readOnly: true
            {{- if $values.agent.enabled }}
            - name: agent-state
              mountPath: /agent-state
              readOnly: true
            {{- end }}
      # A DaemonSet needs a container that keeps running. This one is unprivileged.
      containers:
        - name: done
          image: {{ $values.installer.image }}
          command: [sleep, infinity]
          resources:
            requests: { cpu: 1m, memory: 4Mi }
            limits: { memory: 32Mi }
          securityContext:
            runAsUser: 65534
            runAsNonRoot: true
            {{- include "wasmlsm.unprivileged" . | nindent 12 }}
      volumes:
        - name: node
          hostPath:
            path: /
        - name: token
          projected:
            defaultMode: 0400
            sources:
              - serviceAccountToken: { path: token, expirationSeconds: 600 }
              - configMap: { name: kube-root-ca.crt }
        {{- if $values.agent.enabled }}
        # Once this directory exists, the shim waits for the agent. The kubelet creates it before the
        # node is labelled, so no pod can start ahead of its ceiling.
        - name: agent-state
          hostPath:
            path: /var/lib/wasmlsm/cluster
            type: DirectoryOrCreate
        {{- end }}
{{- end }}
