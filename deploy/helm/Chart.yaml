apiVersion: v2
name: tailrace
description: An LLM server built on a queue
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
