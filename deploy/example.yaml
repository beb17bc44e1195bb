# An HTTP component that may read one volume, and nothing else.
apiVersion: v1
kind: ConfigMap
metadata:
  name: site
data:
  index.html: Hello from wasmlsm
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: site
spec:
  replicas: 2
  selector:
    matchLabels:
      app: site
  template:
    metadata:
      labels:
        app: site
      annotations:
        wasmlsm.io/fs-allow: /srv:ro
        wasmlsm.io/http-health: /healthz
    spec:
      runtimeClassName: wasmlsm
      automountServiceAccountToken: false
      containers:
        - name: server
          # wasmlsm pack server.wasm -t example.com/site:1 -o site.tar
          image: example.com/site:1
          ports:
            - containerPort: 8080
          readinessProbe:
            httpGet:
              path: /healthz
              port: 8080
            periodSeconds: 2
          resources:
            limits:
              memory: 64Mi
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            - name: site
              mountPath: /srv
      volumes:
        - name: site
          configMap:
            name: site
