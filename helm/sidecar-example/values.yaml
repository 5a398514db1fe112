# run or agent: a one-replica StatefulSet. serve: a Deployment that tails the agent of that StatefulSet.
role: run
images:
  app: your-app
  slotcar: slotcar:0.1.0

slotcar:
  standalone: false
