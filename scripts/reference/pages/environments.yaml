title: Environments
parts:
  - doomcut.envs
  - doomcut.envs.contract
  - doomcut.envs.hosting
  - doomcut.envs.adapters.user_suite
  - doomcut.envs.prompt
  - doomcut.rollout.agent.dialogue
  - doomcut.envs.grammar
  - doomcut.envs.tools
  - doomcut.rollout.agent.tool_formats
  - doomcut.envs.adapters.agentgym
  - doomcut.envs.textcraft
  - doomcut.envs.webshop
  - doomcut.rollout.agent.warm_start
  - doomcut.envs.check_suite
  - doomcut.envs.Finding
