apiVersion: v2
name: astraray
description: Nodes as pods for an AstraRay fleet, and optionally its servers and gateways
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.26.0-0"
