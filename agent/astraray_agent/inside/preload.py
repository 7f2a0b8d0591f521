"""Ray imports this in each of its worker processes, before their first task."""

from astraray_agent.inside import printing
from astraray_agent.inside.adoption import adopt
from astraray_agent.inside.plan import Plan

plan = Plan.read()
printing.capture(plan.output_pipe, "ray")
adopt(plan)
