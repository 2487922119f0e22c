# Two leaves of two hosts under two spines. An uplink is half as fast as a host's link.
version: 1
defaults: {rate: 500mbit}
hosts: [h1, h2, h3, h4]
switches: [s1, s2, s3, s4]
links:
  - [h1, s1]
  - [h2, s1]
  - [h3, s2]
  - [h4, s2]
  - [s1, s3, {rate: 250mbit}]
  - [s1, s4, {rate: 250mbit}]
  - [s2, s3, {rate: 250mbit}]
  - [s2, s4, {rate: 250mbit}]
