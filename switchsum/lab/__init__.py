"""Emulated networks of hosts and P4 switches. `launch.start_lab` is the way in.

A client turns a `fabric.Fabric` into a `layout.Layout` (`planning`) and hands it to a `keeper`, the
first process of the lab's namespaces. The keeper builds the `network`, and starts and ends every
process of the lab. When it ends, the kernel takes the rest away.
"""
