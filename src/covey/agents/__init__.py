"""Run the user's agent, and serve it the policy through an OpenAI-compatible endpoint."""

from covey.agents.function import Agent, AgentResult, agent
from covey.agents.protocol import ChatReply, ChatRequest, Complete, RequestError

__all__ = ["Agent", "AgentResult", "ChatReply", "ChatRequest", "Complete", "RequestError", "agent"]
