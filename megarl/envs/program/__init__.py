"""With `rollout.agent_command`, any program is the agent, in a new process for each episode.

It calls the endpoint of envs/agent. A worker process starts it and reads its output, and that
worker's keeper ends whatever it leaves running.
"""
