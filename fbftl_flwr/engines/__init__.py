"""Ways to carry the apps' messages. Only these modules use Flower's internals."""
