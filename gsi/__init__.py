"""Grid security: certificates, proxies, trust, delegation and TLS. Internal to gramway."""
