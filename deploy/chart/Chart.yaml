apiVersion: v2
name: luthier
description: LoRA fine-tuning behind OpenAI's fine-tuning API, with GPU workers that scale on the queue
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
