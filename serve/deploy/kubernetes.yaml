# Needs the image in a registry that the cluster can reach, a claim `judgesmith-models` that holds judge/ and base/, and:
#   kubectl create secret generic judgesmith --from-literal=api-key="$(openssl rand -hex 32)"
apiVersion: apps/v1
kind: Deployment
metadata:
  name: judgesmith
spec:
  replicas: 1
  progressDeadlineSeconds: 1800
  selector:
    matchLabels: { app: judgesmith }
  template:
    metadata:
      labels: { app: judgesmith }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 90 # longer than preStop and --drain-seconds together
      securityContext:
        runAsNonRoot: true
        runAsUser: 2000
        runAsGroup: 0
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: judge
          image: judgesmith:0.1.0
          args: ["judge=/models/judge", "--base", "/models/base"]
          env:
            - name: JUDGESMITH_API_KEY
              valueFrom:
                secretKeyRef: { name: judgesmith, key: api-key }
          ports:
            - { name: http, containerPort: 8000 }
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            failureThreshold: 240
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop: # The Service stops sending before the port closes.
              exec: { command: ["sleep", "10"] }
          resources:
            requests: { cpu: "4", memory: 32Gi }
            limits: { nvidia.com/gpu: 1 }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: models, mountPath: /models, readOnly: true }
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        - name: models
          persistentVolumeClaim: { claimName: judgesmith-models, readOnly: true }
        - name: shared-memory
          emptyDir: { medium: Memory, sizeLimit: 8Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: judgesmith
spec:
  selector: { app: judgesmith }
  ports:
    - { name: http, port: 8000, targetPort: http }
---
# The pod answers on its one port, and can open no connection of its own.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: judgesmith
spec:
  podSelector:
    matchLabels: { app: judgesmith }
  policyTypes: [Ingress, Egress]
  ingress:
    - ports:
        - { port: 8000, protocol: TCP }
