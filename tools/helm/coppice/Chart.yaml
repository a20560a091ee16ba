apiVersion: v2
name: coppice
description: KVM sandboxes for the tool calls of AI agents, as a fleet of nodes behind gateways
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
