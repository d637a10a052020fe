from decamp.executors.shim.main import main

main()
