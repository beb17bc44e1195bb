apiVersion: v2
name: wasmlsm
description: Runs WebAssembly under containerd with kernel-enforced least privilege
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
