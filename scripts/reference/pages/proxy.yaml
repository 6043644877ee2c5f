title: The proxy
parts:
  - doomcut.rollout.proxy
  - doomcut.rollout.proxy.server
  - doomcut.rollout.proxy.endpoints
  - doomcut.rollout.proxy.conversation
  - doomcut.rollout.proxy.folder
  - doomcut.rollout.proxy.access
