from bayesops.cli import main

main()
