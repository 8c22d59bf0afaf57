"""Nodes FIRST to END of a job of COUNT, as real agents in one process. Node 0 coordinates.

They share one set of facts about this host, under different names. The middle node has another NCCL_ALGO.
"""

import asyncio
import json
import os
import resource
import sys
import time
from dataclasses import replace

import psutil

from rankrun.checks import symmetry
from rankrun.checks.node_facts import gather_node_facts
from rankrun.checks.probe_manager import ProbeManager
from rankrun.config.planning import make_plan
from rankrun.config.settings import Settings
from rankrun.core.report import JobResult, Report
from rankrun.job import rendezvous
from rankrun.job.agent import Agent
from rankrun.protocol.connection import Connection
from rankrun.ranks.forkserver import Forkserver
from rankrun.ranks.output.console import Consoles
from rankrun.ranks.output.reporter import Reporter
from rankrun.runs.recorder import RunRecorder
from rankrun_preflight.hardware.limits import raise_soft_limits
from rankrun_preflight.redaction import Redactor

port, count, first, end = map(int, sys.argv[1:])
sent = 0


def counting(send):
    def counted(connection, data):
        global sent
        sent += len(data)
        send(connection, data)

    return counted


async def run_node(node, plan, facts, consoles, redactor):
    plan = replace(plan, rendezvous=replace(plan.rendezvous, node_rank=node, is_host=node == 0))
    reporter = Reporter(consoles, "none")
    agent = Agent(plan, reporter, RunRecorder(None), redactor, Report(JobResult.refused(), ()))
    joined = await rendezvous.join(plan, reporter.say)
    info = replace(facts.info, host=f"gpu{node:04}", node_rank=node, is_coordinator=node == 0)
    facts = replace(facts, info=info)
    await agent.serve(joined.link, facts, ProbeManager(plan, facts, Forkserver(plan), reporter.say))
    if joined.coordinator:
        await joined.coordinator
    return agent.report


async def main():
    raise_soft_limits()
    typed = {"nnodes": [str(count)], "master_port": [str(port)], "nproc_per_node": ["8"]}
    typed["skip"] = ["reachability", "memory", "devices", "known-issues", "scan"]
    environ = {**os.environ, "RANKRUN_TOKEN": "a token", "NCCL_ALGO": "Ring"}
    plan = make_plan(Settings(typed, environ), ["job.py"], check_only=True)
    odd_plan = replace(plan, environment={**plan.environment, "NCCL_ALGO": "Tree"})
    redactor, consoles = Redactor({}, ()), Consoles()
    facts = await gather_node_facts(plan, redactor)
    topics = {
        each.environment["NCCL_ALGO"]: await symmetry.read_topics(each, facts, redactor)
        for each in (plan, odd_plan)
    }

    async def cached_topics(plan, *_):
        return topics[plan.environment["NCCL_ALGO"]]

    symmetry.read_topics = cached_topics
    Connection.send_encoded = counting(Connection.send_encoded)
    print("ready", flush=True)
    sys.stdin.readline()
    cpu, memory = time.process_time(), psutil.Process().memory_info().rss
    plans = {node: odd_plan if node == count // 2 else plan for node in range(first, end)}
    reports = await asyncio.gather(*(run_node(*pair, facts, consoles, redactor) for pair in plans.items()))
    assert all(report.run and report.run.nnodes == count for report in reports), reports[0]
    figures = {
        "ended": time.monotonic(),
        "cpu": time.process_time() - cpu,
        "memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - memory,
        "sent": sent,
        "named": [host for finding in reports[0].findings for host in finding.hosts],
    }
    print(json.dumps(figures))


asyncio.run(main())
