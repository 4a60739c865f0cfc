"""The Ascend routes, one in each file. ops/attention/routes.py lists them."""
