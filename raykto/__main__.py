from raykto.orchestrator.cli import main

main()
