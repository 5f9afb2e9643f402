"""Slurm's job ids. A job that was sent to a named cluster has an id such as `7;other`."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

_CLUSTERS = re.compile(r"\s(?:--clusters?[= ]|-M) *['\"]?(\w[\w.,-]*)")


def clusters_in(directives: Sequence[str]) -> str:
    """Return the clusters that the directives name, with commas between them."""
    matches = _CLUSTERS.findall(" " + "\n ".join(directives))
    return matches[-1] if matches else ""


def cluster_option(clusters: str) -> list[str]:
    return [f"--clusters={clusters}"] if clusters else []


def join_id(number: str, cluster: str) -> str:
    return f"{number};{cluster}" if cluster else number


def split_id(job_id: str) -> tuple[str, list[str]]:
    """Return a job's number, and the option that sends a command to its cluster."""
    number, _, cluster = job_id.partition(";")
    return number, cluster_option(cluster)


def by_cluster(ids: Collection[str]) -> dict[str, dict[str, str]]:
    """For each cluster, map its jobs' numbers to their ids."""
    clusters: dict[str, dict[str, str]] = defaultdict(dict)
    for job_id in ids:
        number, _, cluster = job_id.partition(";")
        clusters[cluster][number] = job_id
    return clusters
