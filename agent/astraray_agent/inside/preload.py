"""Ray imports this in each of its worker processes, before their first task."""

from astraray_agent.inside.adoption import adopt
from astraray_agent.inside.plan import Plan

adopt(Plan.read())
