import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import org.globus.gram.Gram;
import org.globus.gram.GramJob;
import org.globus.gram.GramJobListener;

/** Follow CONTACT RSL [cancel]: submits with JGlobus, and prints each state that it is told of. */
public class Follow {
    public static void main(String[] arguments) throws Exception {
        BlockingQueue<Integer> states = new LinkedBlockingQueue<>();
        GramJob job = new GramJob(arguments[1]);
        job.addListener((GramJobListener) changed -> states.add(changed.getStatus()));
        Gram.ping(arguments[0]);
        job.request(arguments[0]);
        int state;
        do {
            state = states.take();
            System.out.println(GramJob.getStatusAsString(state));
            if (state == GramJob.STATUS_ACTIVE && arguments.length > 2) {
                Gram.jobStatus(job);
                job.cancel();
            }
        } while (state != GramJob.STATUS_DONE && state != GramJob.STATUS_FAILED);
        System.out.println(job.getIDAsString());
        System.exit(0);
    }
}
