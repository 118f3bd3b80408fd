"""Configuring, starting and stopping DNS servers: dnsmasq, Unbound, CoreDNS, any command, or the embedded one."""
