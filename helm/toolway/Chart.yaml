apiVersion: v2
name: toolway
description: An OpenAI-compatible gateway that runs your team's tools on the server.
version: 0.1.0
appVersion: 0.1.0
