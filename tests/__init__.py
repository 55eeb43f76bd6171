"""Every test, and every script that runs as a module of this package, keeps Ray on this machine."""

from examples.local_ray import keep_ray_local

keep_ray_local()
