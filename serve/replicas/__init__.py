"""Several engines behind one front.

The front (front.py) picks a replica for each request (affinity.py) and calls it through a link (links.py).
A replica (replica.py) runs with a share of its machine (reservations.py), in one of two ways:

- On this machine, local.py starts a process (worker.py) and talks to it over a socket pair (channel.py).
- On a Ray cluster, cluster.py or ingress.py deploys it (deployment.py).
"""
