# Two sites that aggregate, joined by slow, long links through a router that only forwards.
version: 1
defaults: {rate: 1gbit}
hosts: [h1, h2, h3, h4]
switches:
  s1: {}
  s2: {}
  s3: {aggregates: false}
links:
  - [h1, s1]
  - [h2, s1]
  - [h3, s2]
  - [h4, s2]
  - [s1, s3, {rate: 100mbit, delay: 2ms}]
  - [s2, s3, {rate: 100mbit, delay: 2ms}]
