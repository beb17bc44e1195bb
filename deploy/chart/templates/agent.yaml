{{- $values := include "wasmlsm.values" . | fromYaml }}
{{- if $values.agent.enabled }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: wasmlsm-agent
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: wasmlsm-agent
  template:
    metadata:
      labels:
        app.kubernetes.io/name: wasmlsm-agent
    spec:
      serviceAccountName: wasmlsm-agent
      nodeSelector:
        wasmlsm.io/runtime: "true"
      tolerations: {{ toJson $values.agent.tolerations }}
      {{- with $values.agent.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      imagePullSecrets: {{ toJson $values.imagePullSecrets }}
      # The agent can be killed at any moment, and its successor cannot start until it has gone.
      terminationGracePeriodSeconds: 1
      containers:
        - name: agent
          image: {{ $values.installer.image }}
          command: [/opt/wasmlsm/wasmlsm-agent]
          args:
            - --node=$(NODE_NAME)
            - --metrics=$(POD_IP):{{ $values.agent.metricsPort }}
            {{- if $values.agent.confirmPods }}
            - --confirm-pods
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
          ports:
            - name: metrics
              containerPort: {{ $values.agent.metricsPort }}
          readinessProbe:
            httpGet: { path: /readyz, port: metrics }
            periodSeconds: 5
          resources: {{ toJson $values.agent.resources }}
          securityContext:
            # Root owns the three directories. With no capability, the agent has only an owner's rights.
            runAsUser: 0
            {{- include "wasmlsm.unprivileged" . | nindent 12 }}
          volumeMounts:
            - name: state
              mountPath: /var/lib/wasmlsm/cluster
            - name: logs
              mountPath: /var/log/wasmlsm
              readOnly: true
            - name: tasks
              mountPath: /run/wasmlsm/tasks
              readOnly: true
      volumes:
        - name: state
          hostPath:
            path: /var/lib/wasmlsm/cluster
            type: DirectoryOrCreate
        - name: logs
          hostPath:
            path: {{ quote $values.agent.logDirectory }}
            type: DirectoryOrCreate
        - name: tasks
          hostPath:
            path: /run/wasmlsm/tasks
            type: DirectoryOrCreate
{{- end }}
