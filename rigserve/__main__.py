from rigserve.cli.main import main

if __name__ == "__main__":  # A process that multiprocessing spawns imports this module again.
    main()
