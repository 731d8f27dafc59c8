"""The public functions, one module a topic. They order the steps and hand them their rules."""
