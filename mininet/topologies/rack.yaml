# Eight hosts on one switch.
version: 1
defaults: {rate: 500mbit}
hosts: [h1, h2, h3, h4, h5, h6, h7, h8]
switches: [s1]
links:
  - [h1, s1]
  - [h2, s1]
  - [h3, s1]
  - [h4, s1]
  - [h5, s1]
  - [h6, s1]
  - [h7, s1]
  - [h8, s1]
