# switchsum plan --topo leafspine:2x4x4 --rate 1gbit --slots 1024 --jobs examples/jobs.yaml
version: 1
defaults:
  server: h16  # only --paper uses it
jobs:
  - name: bert
    hosts: h1-h12
    gradient: 440MB
    priority: 2
  - name: resnet
    hosts: [h9, h10, h13, h14, h15]
    gradient: 98MB
  - name: pipeline
    groups:
      - h1, h2, h5, h6
      - h3, h4, h7, h8
    gradient: 200MB
