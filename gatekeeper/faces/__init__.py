"""The protocols by which a site is reached. A face only parses requests and renders replies."""
