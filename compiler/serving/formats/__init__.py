"""The bodies of requests and replies. One module for each format, and `media` to choose among them."""
